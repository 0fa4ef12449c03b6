"""Nearest rows by Euclidean distance, in memory that is linear in the rows.

Rows are finite and at most about 1 in size. A neighbour that does not exist has the index -1
and an infinite distance.
"""
