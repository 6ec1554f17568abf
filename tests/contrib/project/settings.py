import json
import os

SECRET_KEY = "only for tests"
INSTALLED_APPS = ["shop", "stowq.contrib.django"]
FORCE_SCRIPT_NAME = "/shop"
DEFAULT_AUTO_FIELD = "django.db.models.AutoField"
DATABASES = {"default": json.loads(os.environ["DATABASE"])}
TASKS = {
    "default": {
        "BACKEND": "stowq.contrib.django.Backend",
        "QUEUES": json.loads(os.environ["QUEUES"]),
        "OPTIONS": json.loads(os.environ["OPTIONS"]),
    }
}
