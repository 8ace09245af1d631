def is_prime(number):
    return number > 1 and all(number % divisor for divisor in range(2, number))
