"""Sampling, and the masks of top-k, top-p and min-p.

Each filter keeps the scores from some cut upwards, so no row is sorted. One launch reads the rows
and summarises them. A second, with a workgroup for each row, finds its cut.
"""
