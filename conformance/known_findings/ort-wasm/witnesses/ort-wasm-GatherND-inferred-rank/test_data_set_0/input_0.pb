
BdataJ¼19|<