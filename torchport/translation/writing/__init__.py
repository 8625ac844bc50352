"""From a program to source: statements in order, with names, in classes, in a file."""
