"""The pages. To stay live, a page fetches itself again and keeps whatever has not changed."""
