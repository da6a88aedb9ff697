"""Plans for an H100, in 16 bits. `tools/tune_hrm.py` finds these."""

from .tiles import Plan, Tile

# The shipped Sudoku model, with many rows. Its 82 positions fill too little of a whole head's tile.
SUDOKU = Plan(
    qkv=Tile(128, 256, 64, 8, 3, tma=True, persistent=1, trigger=2),
    attention=Tile(64, 128),
    out=Tile(128, 64, 64, 4, 3, tma=True, trigger=0),
    gate_up=Tile(128, 128, 64, 8, 3, tma=True, persistent=2),
    down=Tile(128, 128, 64, 4, 3, tma=True),
    slots=4,
)

# The paper's model: the plan for up to so many rows.
TUNED = {
    64: Plan(
        qkv=Tile(32, 64, 512, tma=True, preload=True, swap=True),
        attention=Tile(64, 64),
        out=Tile(32, 16, 512, 16, preload=True, split=16, trigger=0),
        gate_up=Tile(32, 128, 512, 8, preload=True, swap=True, trigger=0),
        down=Tile(16, 32, 512, 8, preload=True, split=8),
        slots=32,
    ),
    256: Plan(
        qkv=Tile(64, 32, 128, 4, 4),
        attention=Tile(32, 128, trigger=0),
        out=Tile(64, 32, 512, tma=True, preload=True, trigger=0),
        gate_up=Tile(32, 128, 512, 8, preload=True, swap=True),
        down=Tile(16, 64, 128, 4, 6, swap=True, trigger=0),
        slots=32,
    ),
    512: Plan(
        qkv=Tile(128, 64, 64, 4, 4, tma=True, trigger=0),
        attention=Tile(64, 64),
        out=Tile(64, 64, 512, tma=True, preload=True, trigger=2),
        gate_up=Tile(128, 128, 64, 8, 4, tma=True),
        down=Tile(64, 32, 128, 4, 6, tma=True, trigger=2),
        slots=16,
    ),
    1024: Plan(
        qkv=Tile(128, 64, 64, 4, 4, tma=True, trigger=0),
        attention=Tile(64, 128),
        out=Tile(64, 64, 128, 4, 4, tma=True),
        gate_up=Tile(128, 64, 64, 4, 3, tma=True, trigger=2),
        down=Tile(64, 64, 128, 4, 4, tma=True),
        slots=16,
    ),
    2048: Plan(
        qkv=Tile(128, 64, 64, 8, 3, tma=True, trigger=2),
        attention=Tile(64, 64),
        out=Tile(64, 128, 64, 4, 6, tma=True, trigger=2),
        gate_up=Tile(128, 128, 64, 8, 4, tma=True, persistent=1, trigger=0),
        down=Tile(64, 128, 64, 4, 6, tma=True, trigger=2),
        slots=8,
    ),
    4096: Plan(
        qkv=Tile(128, 128, 64, 8, 4, tma=True, persistent=1, trigger=2),
        attention=Tile(64, 128),
        out=Tile(128, 128, 64, 8, 3, tma=True, persistent=2),
        gate_up=Tile(128, 256, 64, 8, 3, tma=True, persistent=1, trigger=2),
        down=Tile(128, 128, 64, 8, 4, tma=True, persistent=1),
        slots=8,
    ),
}
