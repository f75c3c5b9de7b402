"""BLAS's thread count belongs to the process, and is left as it was found."""

from concurrent.futures import ThreadPoolExecutor

from threadpoolctl import threadpool_info, threadpool_limits

from latentry.data.threads import single_threaded


def counts():
    return {lib["num_threads"] for lib in threadpool_info() if lib["user_api"] == "blas"}


def test_the_last_holder_restores_the_count_from_any_thread():
    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        first, second = single_threaded(), single_threaded()
        first.__enter__()
        other.submit(second.__enter__).result()
        first.__exit__(None, None, None)
        assert counts() == {1}
        other.submit(second.__exit__, None, None, None).result()
        assert counts() == {2}


def test_other_threads_can_set_limits_afterwards():
    def limited():
        with threadpool_limits(1, "blas"):
            return counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        with single_threaded():
            pass
        assert other.submit(limited).result() == {1}
