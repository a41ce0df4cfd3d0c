"""Whole models: the decoder, and what pools its states or shows it images."""
