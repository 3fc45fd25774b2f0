"""Run with `python3 -m unittest discover src`."""

import unittest

from greetings import greeting_for


class GreetingTest(unittest.TestCase):
    """The wording."""

    def test_a_name_is_greeted(self) -> None:
        """The name comes from the key `name`."""
        self.assertEqual(greeting_for({"name": "world"}), "Hello, world!")

    def test_a_stranger_is_greeted_too(self) -> None:
        """A ConfigMap may have no data."""
        self.assertEqual(greeting_for({}), "Hello, stranger!")
