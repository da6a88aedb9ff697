"""ACT training of an HRM on Sudoku."""
