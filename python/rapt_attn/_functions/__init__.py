"""Turns `score_mod` and `mask_mod` into a program that the extension can plan.

A function runs once for each call, on values that record what is done to them. All of this is plain Python, so that
`torch.compile` can follow it and keep only the result.
"""
