"""Reading in groups: members and their partitions, consumers, and subscribers."""
