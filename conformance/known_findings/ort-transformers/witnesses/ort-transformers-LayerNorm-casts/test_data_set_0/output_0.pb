
ByJ½;f¶