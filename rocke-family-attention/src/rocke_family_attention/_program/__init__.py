"""What a spec launches, and for which requests it is right. All of it is data."""
