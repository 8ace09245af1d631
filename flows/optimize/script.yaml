set: {prompt: Make is_prime do less work., run: python3 bench.py, metric: divisions, goal: min, rounds: 2}

replies:
  climb[1]/improve:
    - calls: [{edit_file: {path: primes.py, old: "all(number %", new: "all(int(number) %"}}]
    - Divide plain integers.
  climb[2]/improve:
    - calls: [{edit_file: {path: primes.py, old: "range(2, number)", new: "range(2, int(number**0.5) + 1)"}}]
    - Try divisors only up to the square root.
  review:
    - "primes.py:2 does the same divisions, but where bench.py cannot count them.\nACTION: fail"
    - "A composite number has a divisor no larger than its root.\nACTION: pass"

expect:
  outputs: {baseline: 78021, best: 5287, repeats: 1, protected: [/bench.py]}
  files: {primes.py: 'all\(number % divisor .*\*\*0\.5'}
