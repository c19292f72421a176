"""Logs with one event a row, as each user's history of items. Start reading at `opening.py`.

Note [Events stay on disk]
    Memory follows the number of users and items, and not that of events. The events are sorted in
    temporary files, a range of users at a time. A batch then reads only its users' spans.
"""
