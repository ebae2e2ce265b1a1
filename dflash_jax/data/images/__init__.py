"""Images in chats: where they stand, how they are read, and the tokens that name them."""
