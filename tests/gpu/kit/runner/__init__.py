"""Runs the stages of an unpacked kit and writes their report, with the standard library alone."""
