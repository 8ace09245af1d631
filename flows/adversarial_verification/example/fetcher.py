from urllib.request import urlopen


def fetch(url, attempts=3, timeout=10):
    for attempt in range(1, attempts + 1):
        try:
            with urlopen(url, timeout=timeout) as response:
                return response.read()
        except OSError:
            if attempt == attempts:
                raise
    raise ValueError("attempts must be at least 1")
