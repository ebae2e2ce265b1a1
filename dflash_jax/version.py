"""This release."""

VERSION = "0.3.0"
