"""How requests are joined, and what tells whether that changed an answer."""
