"""The callbacks, and what turns Lightning's hooks into calls of the layers below."""
