"""The public classes of the queues that are written in Python: `stowq.nats` and `stowq.pure`.

They have the calls of `stowq.Queue` and its kin. They check arguments and encode values, and leave
the rest to a back end, whose interface is in `backend.py`.
"""
