"""The record of a run to files, text and plots."""
