"""Counts divisions, which unlike seconds are the same on every run."""

from primes import is_prime


class Counted(int):
    divisions = 0

    def __mod__(self, divisor):
        Counted.divisions += 1
        return int(self) % divisor


assert sum(is_prime(Counted(number)) for number in range(1000)) == 168
print(f"divisions: {Counted.divisions:,}")
