"""Patterns that replace parts of a program by layers. One that is missed costs no correctness."""
