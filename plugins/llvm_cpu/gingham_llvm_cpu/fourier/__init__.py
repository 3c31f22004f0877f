"""Stockham's FFT, with one signal in each lane, so that its butterflies never shuffle.

Real signals of even length are transformed as complex ones of half the length. Signals too long for
the second cache, or too few to fill the lanes, are first split into many shorter ones.
"""
