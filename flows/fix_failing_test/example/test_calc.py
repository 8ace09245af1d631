from calc import add


def test_equal_numbers():
    assert add(2, 2) == 4


def test_different_numbers():
    assert add(2, 3) == 5
