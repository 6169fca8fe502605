"""NumPy and SciPy each bring a pool of BLAS threads. On small matrices the two only fight, up to 50 times slower."""

from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

_WIDE = 500  # columns of numbers, from which products are large enough to repay threads

_pools = cache(ThreadpoolController)


def threads_for(numbers: int) -> AbstractContextManager[object]:
    """One BLAS thread, unless the table has very many columns of numbers."""
    return nullcontext() if numbers >= _WIDE else _pools().limit(limits=1, user_api="blas")
