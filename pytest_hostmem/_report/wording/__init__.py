"""Turns verdicts into the words of findings. `findings.py` says which function words which evidence."""
