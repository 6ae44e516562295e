"""Latency tables: planning, building and calibrating one, and predicting from it."""
