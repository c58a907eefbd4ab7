
BdataJ„'n¸"³7±