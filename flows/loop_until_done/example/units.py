def to_fahrenheit(celsius):
    return celsius * 9 / 5  # TODO: add the offset of 32


def to_miles(kilometres):
    return kilometres / 1.6  # TODO: use the exact factor, 1.609344
