"""What every layer needs to talk to users: errors, units, schemas, files and progress."""
