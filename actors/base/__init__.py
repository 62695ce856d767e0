"""What every actor stands on: mailboxes, supervision and the event loop."""
