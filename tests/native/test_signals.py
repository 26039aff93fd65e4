"""Signal handlers run in the middle of a long native call, and an exception from one ends it."""

import pytest

# `during(call, handler)` runs the handler once, from inside the native part of the call. Another
# thread repeats a signal until it arrives there. The portable kernels make the calls long.
SETUP = """
        import _thread, os, signal, threading
        fastq4.configure(isa="scalar")
        rng = np.random.default_rng(0)
        def normal(*shape): return rng.standard_normal(shape, "f4")

        def during(call, handler, is_inside=lambda frame: frame.f_code.co_name == "_run_on_cpu"):
            handled, stop = [], threading.Event()
            def on_signal(number, frame):
                if not handled and is_inside(frame):
                    handled.append(True)
                    handler()
            def keep_signalling():
                while not stop.wait(0.02):
                    _thread.interrupt_main()
            signal.signal(signal.SIGINT, on_signal)
            threading.Thread(target=keep_signalling, daemon=True).start()
            try:
                call()
            finally:
                stop.set()
            return bool(handled)

        def interrupt(call):
            try:
                during(call, lambda: signal.default_int_handler(signal.SIGINT, None))
            except KeyboardInterrupt:
                return
            raise AssertionError("the call finished")

        w, x = fastq4.quantize(normal(2048, 1024)), normal(16, 1024)
        expected = fastq4.q4_matvec(w, x)
"""


@pytest.mark.parametrize("threads", ["1", "3"])
def test_ctrl_c_ends_a_call_before_it_has_finished(threads, run_python):
    script = """
        q = np.ones((1 << 18, 16), "f4")  # minutes of attention
        out = np.zeros_like(q)
        interrupt(lambda: fastq4.causal_attention(q, q, q, out=out))
        print(out.all())

        wide = fastq4.QTensor.from_buffer(np.zeros(18 << 21, "u1"), "q4_0", (2048, 1 << 15))
        batch, out = np.zeros((2048, 1 << 15), "f4"), np.ones((2048, 2048), "f4")
        interrupt(lambda: fastq4.q4_matvec(wide, batch, out=out))
        print(not out.any(), (fastq4.q4_matvec(w, x) == expected).all())
    """
    assert run_python(SETUP + script, FASTQ4_THREADS=threads).split() == ["False", "False", "True"]


def test_an_interrupted_layer_leaves_its_cache_as_it_was(run_python):
    script = """
        matrices = {name: normal(32, 32) / 8 for name in "q k v o gate up down".split()}
        layer = fastq4.Layer(**matrices, heads=2, kv_heads=2)
        prompt, token = normal(5, 32), normal(32)
        cache, untouched = fastq4.KVCache(1 << 19, 2, 16), fastq4.KVCache(8, 2, 16)
        fastq4.full_layer(layer, prompt, cache), fastq4.full_layer(layer, prompt, untouched)
        interrupt(lambda: fastq4.full_layer(layer, np.ones((1 << 18, 32), "f4"), cache))
        print(cache.position)
        y, right = (fastq4.full_layer(layer, token, each) for each in (cache, untouched))
        print((y == right).all())
    """
    assert run_python(SETUP + script).split() == ["5", "True"]


def test_a_handler_may_compute_and_fork_and_the_call_goes_on(run_python):
    script = """
        def compute_and_fork():
            assert (fastq4.q4_matvec(w, x) == expected).all()
            assert (fastq4.compile(lambda x: x @ w.T * 1)(x) == expected).all()
            children.append(os.fork() if hasattr(os, "fork") else None)
        def is_partly_done(frame):
            return out.any() and not out.all()

        def keep_busy():  # competes for the GIL and for the pool
            while not children:
                fastq4.q4_matvec(w, x[0])
        children, repeats, handled = [], 16, False
        threading.Thread(target=keep_busy, daemon=True).start()
        while not handled:  # until the call lasts long enough to be paused
            repeats *= 2
            batch, out = np.tile(x, (repeats, 1)), np.zeros((16 * repeats, 2048), "f4")
            call = lambda: fastq4.q4_matvec(w, batch, out=out)
            handled = during(call, compute_and_fork, is_partly_done)
        is_right = (out == np.tile(expected, (repeats, 1))).all()
        if children == [0]:
            os._exit(0 if is_right else 1)
        print(is_right, os.wait()[1] if children[0] else 0)
    """
    assert run_python(SETUP + script, FASTQ4_THREADS="3") == "True 0"
