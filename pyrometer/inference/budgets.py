"""How much a method may spend when the user sets no length. Operations are counted, not seconds, so seeds repeat.

An operation is one element of one compiled statement, for one chain. Two cores do about ten billion a second.
"""

SAMPLING = 2e12  # about four minutes; random walks and Langevin chains get half
TRAINING = 1e12
CHECKING = 4e11  # a guide's short NUTS run
WEIGHING = 2e10  # its importance weights
BLOCK = 2e10  # between two looks for Ctrl-C
SPARE = 3e9  # on draws beyond those that the checks need
PRECONDITIONED_MOVES = 1_000_000_000  # of one latent in one chain, under a given metric: about two minutes

# What other work costs, in operations a chain, as timed on two cores. The GPU's figure is a guess.
CALL = 20_000  # the Python around one leapfrog step
NATIVE_CALL = 300  # the same, in machine code
LATENT = 40  # a step's tree, for each latent
CHECKED_SCALAR, SCREENED_SCALAR = 1200, 100  # a draw's share of R-hat and ESS, and of the screen before them
PLAIN_RUN = 2_000_000  # a small model in plain Pyro
GPU_SPEED = 16

# Numbers kept as draws, at 8 bytes each.
SAMPLER_VALUES = 250_000_000
SPARE_PREDICTIONS = 25_000_000  # that spare draws may come to, in a prediction of the data
LANGEVIN_VALUES = 40_000_000
GUIDE_VALUES = 10_000_000
