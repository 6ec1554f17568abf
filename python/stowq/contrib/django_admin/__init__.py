"""Pages in Django's admin for the jobs, tasks, workers and schedules of stowq back ends.

INSTALLED_APPS += ["stowq.contrib.django", "stowq.contrib.django_admin"]
"""
