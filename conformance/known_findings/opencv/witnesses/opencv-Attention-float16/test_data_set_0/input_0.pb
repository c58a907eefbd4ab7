
BinputJ·´È¹