"""`make test` puts this folder on PYTHONPATH, so Python runs this file in each of the many processes that start."""

import gc

gc.set_threshold(50_000)  # at the default of 700, a fifth of the time that imports take goes on searching for garbage
