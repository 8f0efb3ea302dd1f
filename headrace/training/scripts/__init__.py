"""Programs that run in the user's image, so they use nothing of Headrace and suit Python 3.8."""
