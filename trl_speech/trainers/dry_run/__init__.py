"""What a run will cost, found out before it is paid for. `bridge/rehearsal.py` runs a trainer's steps for it."""
