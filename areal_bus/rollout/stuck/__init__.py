"""Keeping a user's workflow from hanging or ending the process that runs it.

Workflows stay on the main thread's event loop, where a signal can interrupt a blocking call, and where
they can share clients and locks.

    watchdog.py     all the watches of a process, and what `status` says of them
    watch.py        one episode, set-up or tear-down: its tasks, and giving it up
    clocks.py       how long it has made no progress
    blocking.py     a thread that acts while the loop is blocked, and interrupts the call that blocks it
    heartbeats.py   what that thread tells the controller meanwhile
    thread_pool.py  `asyncio.to_thread`, for calls that may never return
    stacks.py       where in the user's code something stands
"""
