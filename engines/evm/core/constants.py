"""Every constant that was tuned for classification quality, with the data on which it was chosen.

"Development data" means Letter, CLINC150 and the generated tasks of `benchmarks.open_set_tasks`. "Validation
splits" means CLINC150's validation part, and rows held out from the training parts of BANKING77, Letter, MNIST,
optical digits and Fashion-MNIST, and from UCI's Landsat, pen digits, Libras and vehicle tables.
A stored model is scored with `KERNEL_OUTPUT_WEIGHT`, the hull constants and the pooling constants, so changing
one needs a new format. A dictionary with Boolean keys is indexed by whether the distance is cosine.
"""

# Whitening (development data): the minimum shrinkage of the within-class covariance towards the identity.
MIN_SHRINKAGE = {"half whitened": 0.4, "whitened": 0.02}

# Radial compression (validation splits and generated tasks). With fewer classes or columns, unknown inputs often
# lie beyond the known classes, where it shortens their distances.
COMPRESSION_EXPONENT_AND_OFFSET = (0.5, 0.5)
COMPRESSION_MIN_CLASS_COUNT, COMPRESSION_MIN_DIMENSIONS = 4, 8

# Principal components (validation splits of MNIST and of Fashion-MNIST's pixels).
PRINCIPAL_COMPONENT_COUNT = 64
PRINCIPAL_MIN_VARIANCE_FRACTION = 0.8
"""They are a candidate only if they hold this much of the variance, as they do for pixels."""

# Neighborhood components analysis (development data). A higher rank gained nothing on sentence embeddings.
NCA_MAX_RANK = 160
NCA_LEARNING_RATE = 0.18
NCA_INVERSE_TEMPERATURE = {False: 12.0, True: 7.5}
NCA_INPUT_NOISE = {False: 0.15, True: 0.65}
"""The norm of the noise that regularizes the projection, relative to the norm of the inputs."""
RETAINED_SINGULAR_VALUE = 0.3
"""A direction is retained by a projection if its singular value is this fraction of the largest."""
NCA_MIN_COSINE_CLASS_COUNT = 10
"""With fewer classes, a projection of embeddings maps unknown inputs onto the known classes (validation splits,
and one of Fashion-MNIST). Model selection cannot detect that, since its pseudo-unknowns are of trained classes."""

# Smoothing and pooling (development data).
SMOOTHING_WEIGHTS = {5: 0.5, 0: 0.0, 12: 0.8}
"""By number of neighbors, the default first: the weight of their mean in a smoothed point."""
DENSITY_EXPONENT = 0.3
"""λ grows as this power of the local neighbor distance. Twice as much helped only rare classes."""
MARGIN_EXPONENT = {False: 0.3, True: 0.1}
"""The weight of a vector's own log λ. On the sphere, a wide margin mostly marks where unknown inputs fall."""

# Kernel ridge regression (validation splits).
KERNEL_RIDGE_PENALTY = 0.04
KERNEL_OUTPUT_WEIGHT = 1.75
"""A squared distance is multiplied by exp(weight × (1 − the regression's output for the class))."""
CLASS_BIAS_WEIGHT = 0.35
"""On the log ratio of class sizes. More helps if classes are equally frequent in use, and harms if they are not."""
KERNEL_NEIGHBOR_EXPONENT = 0.2
"""γ times the median squared distance to the nearest neighbor."""
KERNEL_GAMMA_RANGE = (0.5, 8.0)

# Local hulls (validation splits).
HULL_NEIGHBOR_COUNT = 24
HULL_CLASS_COUNT = 2
"""The other classes, which rarely win, get the distance to their nearest landmark."""
HULL_RIDGE_FRACTION = 0.04
"""ρ, relative to the mean squared distance to the neighbors."""
HULL_EXPONENT = 0.6
HULL_MAX_COSINE_CLASS_COUNT = 50
"""They helped the embeddings of 38 intents of BANKING77, and harmed those of 75 and 150 of CLINC150."""

# Model selection (development data): the z-score by which a candidate must beat the incumbent.
METRIC_MIN_Z_SCORE = 2.0
REFINEMENT_MIN_Z_SCORE = 1.0

# Set cover (validation splits): a tuned model that is reduced at a threshold keeps this fraction at least.
MIN_COVER_FRACTION = 0.1
LLOYD_ITERATION_COUNT = 6
LANDMARK_STEP_COUNT, LANDMARK_MOMENTUM = 16, 0.6
LANDMARK_STEP_SIZE = 0.25
"""Relative to the root mean square distance from a row to its nearest landmark."""

# Small classes (validation splits of BANKING77 with geometric class sizes).
SMALL_CLASS_RATIO = 4
"""A class is small if the class at the upper quartile of the rows is this many times larger."""
SIZE_GROUP_BOUNDS = (3, 9, 27, 81, 243)
"""The largest class size of each group of small classes."""
CREDITED_FRACTION = 0.5
"""The fraction of the first group's simulated inputs that may also pass by one of its real scores."""
DONOR_COUNT_EXPONENT = 1.5
"""Simulated distances are increased by their standard deviation, divided by this power of the donor count."""
PROXIMITY_WHITENING_RANK, PROXIMITY_WHITENING_WEIGHT = 96, 0.5
"""A direction is divided by √(1 + weight × its within-class variance, relative to the mean variance)."""

# Incremental updates (CLINC150): each 1% of new classes costs a stale transform 0.1 points of OSCR.
REFIT_ROW_FRACTION, REFIT_CLASS_FRACTION = 0.1, 0.05

# Class discovery (validation splits of BANKING77).
DISCOVERY_PROJECTION_WEIGHT = 0.5
DISCOVERY_F_BETA = 0.4
"""Below 1, pure clusters are preferred to complete ones."""
