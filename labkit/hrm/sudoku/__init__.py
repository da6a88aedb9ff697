"""Sudoku for the HRM: puzzles, an exact solver, and solving with early exit."""
