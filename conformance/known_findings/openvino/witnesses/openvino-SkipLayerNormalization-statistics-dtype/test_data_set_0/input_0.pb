
BinputJ~¸G²¨º