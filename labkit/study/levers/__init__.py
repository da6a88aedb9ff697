"""What the speed_levers notebook measures with."""
