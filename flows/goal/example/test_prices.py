import unittest

from prices import total


class Prices(unittest.TestCase):
    def test_total(self):
        self.assertEqual(total([2, 3]), 5)
