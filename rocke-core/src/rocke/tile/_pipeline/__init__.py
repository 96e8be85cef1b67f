"""The one pipeline: a kernel says what it loads and how deep, and the pipeline moves the tiles.

    loads = {x: Load.of(view, shape[x], mma.reader(x), stages=3) for x, view in views.items()}

    def kernel(pipe):
        def multiply(step, tiles, sums):
            with pipe.matrix_work():
                return mma.contract(tiles["m"], tiles["n"], plus=sums)

        with pipe.open(views, over="k") as k_loop:
            sums = k_loop.each(multiply, mma.zeros())
        pipe.store(result, sums)

    Pipeline(target, mma.threads, loads).run(kernel)

That body serves uniform waves, ping-pong and warp specialisation. `docs/pipeline.md` is the manual.

What is declared, and needs no kernel:
    _load        `Load`: one tensor's tiles, their route and their depth
    _store       `Store`, and the TMA store
    _plan        `Pipeline`: the threads, the shared memory and the TMA boxes that those come to

What a kernel calls:
    _pipe        `Pipe`: opens streams, marks matrix work, and stores
    _streams     `Streams`: the loops, and the buffer protocol (prefetch, wait, release)
    _sources     Where a step's tile lies, and in which order the steps come
    _scheduler   Which work tiles a workgroup takes; `_grouped` finds them on the device
    _stream_k    The scheduler that deals steps, and the sum of the tiles that it splits
    _simple      `pipeline`, `Schedule` and `Stream`: one loop, in memory that the caller lends

How it is done:
    _memory      Where the buffers lie
    _buffers     The buffers that the waves fill themselves
    _tma         The buffers that a producer fills by TMA
    _roles       Warp specialisation; `_partition` takes the producer's code out of the kernel's
    _pingpong    Turns at the matrix unit
"""
