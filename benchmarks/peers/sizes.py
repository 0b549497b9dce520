"""How much work every program in the comparison does."""

ROUNDS, STEPS, BATCH, RATE, SIZE, LABS = 4, 11, 64, 3e-4, 64, 5
