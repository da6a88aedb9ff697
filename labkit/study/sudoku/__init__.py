"""The `hrm_sudoku` study's measurements, and the commands that train and solve."""
