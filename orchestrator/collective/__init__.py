"""Receives full weights from a trainer's process group, into an upload that the ordinary update then reads.

A call goes from `keeper` to its policy's `receiver`, which checks it against the open `transfer`, and `buckets` has a
`group`'s process, `rank`, write the broadcasts that `layouts` expects.
"""
