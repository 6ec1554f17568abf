"""Looking into and mending any kind of directory: what the commands and the dashboard share."""
