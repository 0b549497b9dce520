"""Reading users' images and labels."""
