"""Guessing ahead: the drafters, and the choice of which guesses to check. Start with drafter.py."""
